"""List a command's options under headings in `--help`. Typer does that only through Rich, which is slow to import."""

from typing import Any

from typer.core import TyperCommand

# Each heading has the names of its parameters. An option that is under none is listed first.
_HEADINGS = {
    "The model and its inputs": "commands function inputs sizes calls parameters trust",
    "Output": "output in_place vmfb report_file as_json verbose",
    "Stored trials": "db fresh",
    "Machines": "devices device jobs ray",
    "Advanced": "trials search seed knobs max_spill flush_denormals compile_only "
    "timer warmup rep flush sleep_us compile_timeout run_timeout",
}
_HEADING_OF = {name: heading for heading, names in _HEADINGS.items() for name in names.split()}


class GroupedCommand(TyperCommand):
    """A command with too many options for one list."""

    # Typer's releases differ in where these two types come from.
    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = {heading: list[tuple[str, str]]() for heading in ("Arguments", "Options", *_HEADINGS)}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                groups[_HEADING_OF.get(str(parameter.name), usual)].append(record)
        for heading, records in groups.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
