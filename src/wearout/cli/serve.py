"""`wearout serve`: start the HTTP service."""

from pathlib import Path
from typing import Annotated

import typer

from wearout.cli.options import PolicyPath
from wearout.cli.serve_config import apply_config, configured_arms
from wearout.errors import InputError, require_extra
from wearout.io.options import ReadOptions
from wearout.policies.policy import Policy


def serve(
    ctx: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A saved model's folder, or 'upstream' for base_score alone."),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            is_eager=True,
            callback=apply_config,
            help="Any of these options as TOML, and the arms of an experiment.",
        ),
    ] = None,
    experiment: Annotated[
        str, typer.Option(metavar="NAME", help="Under a new name, users are assigned to arms afresh.")
    ] = "",
    store: Annotated[
        str,
        typer.Option(metavar="PATH_OR_URL", envvar="WEAROUT_STORE", help="An SQLite file or a Redis URL."),
    ] = "wearout.db",
    history: Annotated[
        list[str] | None, typer.Option(metavar="LOG", help="A log to load into the store first. Repeatable.")
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65_535, help="0 takes a free one.")] = 8000,
    workers: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Processes; one a core.")] = 1,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds the bearer token; or set WEAROUT_TOKEN.")
    ] = None,
    keep_days: Annotated[
        float | None,
        typer.Option(metavar="N", help="How long the store keeps events, if not as the model needs."),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The memory to stay within while loading --history, as in 2GB."),
    ] = None,
    spill_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where a history that exceeds the memory is kept.")
    ] = None,
    policy_path: PolicyPath = None,
    *,
    policy: Policy,
    reading: ReadOptions,
) -> None:
    """Rank over HTTP, with live state. A new model or an edited policy file is picked up while serving."""
    require_extra("serve", "'wearout serve'", "starlette", "uvicorn", "prometheus_client", "swagger_ui")
    from wearout.policies.policy_file import PolicyFile
    from wearout.serving.http.settings import ServerSettings, read_token

    arms = configured_arms(ctx, config, model, policy, policy_path)
    if not arms and model is None:
        raise InputError(
            "Give a MODEL to serve, or --config with a file that names one or has [[arm]] tables."
        )
    if not arms and experiment:
        raise InputError("An experiment needs arms. Give --config with a file that has [[arm]] tables.")
    rules = policy if policy_path is None else PolicyFile(policy_path, policy)
    settings = ServerSettings(
        model or "",
        store,
        rules,
        reading,
        keep_days,
        host,
        port,
        workers,
        read_token(token_file),
        arms,
        experiment,
        memory,
        spill_dir,
    )
    from wearout.serving.http import server

    server.serve(settings, history or ())
