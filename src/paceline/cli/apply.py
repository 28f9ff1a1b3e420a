"""`apply` and `validate`."""

import click

from paceline.cli import options
from paceline.cli.files import Files
from paceline.cli.surroundings import surroundings


@click.command()
@options.manifest_flags
@options.ignore_resources
@click.option("--replace", is_flag=True, help="Delete a job of the same name first, with its logs.")
@click.option("--dry-run", is_flag=True, help="Show what would run, and change nothing.")
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]))
@options.target
def apply(
    filenames: tuple[str, ...],
    mounts: tuple[str, ...],
    command: str | None,
    image: str | None,
    workdir: str | None,
    ignore_resources: bool,
    replace: bool,
    dry_run: bool,
    output: str | None,
    context: str | None,
    namespace: str | None,
) -> None:
    """Create or update the jobs in a file, and return.

    \b
    paceline apply -f job.yaml
    """
    files = Files(
        filenames,
        surroundings(context, workdir, mounts, ignore_resources),
        on_cluster=bool(context),
        namespace=namespace,
        command=command,
        image=image,
    )
    client = options.connect(context, namespace)
    items = files.submit(client, "replace" if replace else "apply", dry_run=dry_run)
    for item in items:
        name = item["job"]["metadata"]["name"]
        if not output:
            click.echo(f"{name} {item['result']}" + (" (dry run)" if dry_run else ""))
            for replica in item.get("replicas", ()):
                options.print_object([replica], "yaml")
        for warning in item["warnings"]:
            options.warn(f"{name}: {warning}")
    if output:
        options.print_object({"items": items if dry_run else [i["job"] for i in items]}, output)


@click.command()
@options.manifest_flags
@options.target
def validate(
    filenames: tuple[str, ...],
    mounts: tuple[str, ...],
    command: str | None,
    image: str | None,
    workdir: str | None,
    context: str | None,
    namespace: str | None,
) -> None:
    """Check a file without running anything. It needs neither controller nor cluster.

    \b
    paceline validate -f job.yaml
    """
    files = Files(
        filenames,
        surroundings(context, workdir, mounts),
        on_cluster=bool(context),
        namespace=namespace,
        command=command,
        image=image,
    )
    for job in files.jobs:
        click.echo(f"{job.name} is valid")
