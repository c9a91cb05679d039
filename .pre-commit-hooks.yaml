- id: specmgr-check
  name: specmgr check
  description: Check each model of specmgr.toml, or of [tool.specmgr], with its tuning specs.
  entry: specmgr check
  language: python
  files: '\.(mlir|mlirbc|flags|onnx|pt2)$|(^|/)(specmgr|pyproject)\.toml$'
  pass_filenames: false

- id: specmgr-check-specs
  name: specmgr check, on the changed specs
  description: Check the tuning specs that a commit changes. It needs no project file and no model.
  entry: specmgr check
  language: python
  files: '\.spec\.mlir$'
  require_serial: true
