"""The commands `apply`, `validate` and `convert`."""

from typing import Any

import click

from paceline.api.documents import to_yaml
from paceline.api.rules import Mode
from paceline.cli import options
from paceline.cli.output.terminal import print_object, warn
from paceline.client.manifests.reading import read_files
from paceline.client.manifests.submit import Manifests
from paceline.client.naming import label, request_warnings
from paceline.client.targets import Target
from paceline.errors import InputError
from paceline.formats.bundle import missing_references


@click.command()
@options.manifest_flags
@options.ignore_resources
@click.option("--replace", is_flag=True, help="First delete an existing job and its logs.")
@click.option("--dry-run", is_flag=True, help="Show what would run, and change nothing.")
@options.output
@options.target
def apply(
    mounts: tuple[str, ...],
    workdir: str | None,
    ignore_resources: bool,
    replace: bool,
    dry_run: bool,
    output: str | None,
    target: Target,
    **reading: Any,
) -> None:
    """Create or update the jobs, queues and scale requests in a file, and return.

    \b
    paceline apply -f job.yaml
    """
    bundle = read_files(**reading)
    files = Manifests(bundle, target.submission(workdir, mounts, ignore_resources), target, warn)
    client = target.connect(warn)
    mode: Mode = "replace" if replace else "apply"
    # Tried first, so that a request that is refused keeps the jobs from being submitted too.
    tried = files.apply_scale_requests(client, mode, dry_run=True)
    items = files.submit(client, mode, dry_run=dry_run)
    items += tried if dry_run else files.apply_scale_requests(client, mode)
    items = files.queue_results + items
    objects = [item.get("job") or item.get("request") or item["object"] for item in items]
    for item, obj in zip(items, objects, strict=True):
        if not output:
            click.echo(f"{label(obj)} {item['result']}{' (dry run)' if dry_run else ''}")
            for replica in item.get("replicas", ()):
                print_object([replica], "yaml")
        for warning in item.get("warnings") or ([] if dry_run else request_warnings(obj)):
            warn(f"{label(obj)}: {warning}")
    if output:
        print_object({"items": items if dry_run else objects}, output)


@click.command()
@options.manifest_flags
@options.target
def validate(mounts: tuple[str, ...], workdir: str | None, target: Target, **reading: Any) -> None:
    """Check a file without running anything. It needs no controller or cluster.

    \b
    paceline validate -f job.yaml
    """
    bundle = read_files(**reading, to_run=False)
    submission = target.submission(workdir, mounts, ignore_resources=False)
    files = Manifests(bundle, submission, target, warn)
    for text in missing_references(bundle):
        warn(text)
    shared = (label(each.dump()) for each in files.queue_objects)
    for name in (*bundle.runtimes, *shared, *(job.name for job in files.jobs)):
        click.echo(f"{name} is valid")
    jobs = {(job.namespace, job.name) for job in files.jobs}
    for request in files.requests:
        click.echo(f"scalerequest/{request.name} is valid")
        if (request.namespace, request.spec.job) not in jobs:
            missing = f"its job {request.spec.job} is not in the file, so it must exist already"
            warn(f"scalerequest/{request.name}: {missing}")


@click.command()
@options.reading_flags
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]), default="yaml")
def convert(output: str, **reading: Any) -> None:
    """Print what a file holds as native objects. It needs no controller or cluster.

    \b
    paceline convert -f scale-out.yaml
    """
    bundle = read_files(**reading, to_run=False)
    if bundle.missing_runtimes:
        raise InputError("\n".join(bundle.missing_runtimes))
    for text in bundle.warnings:
        warn(text)
    items = [source.value for source in bundle.sources]
    # Pods may name a PriorityClass of Kubernetes', so it is kept as it is, like a Secret.
    for new, _, written in bundle.sharing:
        is_kept = written.value["apiVersion"].startswith("scheduling.k8s.io/")
        items.append(written.value if is_kept else new.dump())
    items += [manifest.dump() for manifest, _ in (*bundle.jobs, *bundle.requests)]
    if output == "json":
        print_object({"items": items}, output)
    else:
        click.echo("---\n".join(map(to_yaml, items)), nl=False)
