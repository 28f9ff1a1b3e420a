"""`schema`."""

import click

from paceline.cli.output.terminal import print_object


@click.command()
def schema() -> None:
    """Print a JSON Schema of Paceline's own kinds, for editors.

    Rules between fields are beyond it: `paceline validate` has the last word.

    \b
    paceline schema > paceline.schema.json
    """
    from paceline.installation.editor_schema import editor_schema

    print_object(editor_schema(), "json")
