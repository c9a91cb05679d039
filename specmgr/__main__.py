from specmgr.cli import main

main()
