"""The `rollserve` command."""

import logging
import signal
import sys
import warnings

import cyclopts

from rollserve import __version__
from rollserve.cli import commands, kube, results
from rollserve.cli.evaluate import run_eval
from rollserve.cli.relay import relay
from rollserve.cli.serve import serve
from rollserve.cli.verify import verify
from rollserve.errors import RollserveError

app = cyclopts.App(
    name="rollserve",
    help="Exact rollouts and LoRA pushes for reinforcement learning.",
    version=__version__,
)
app.command(serve, config=cyclopts.config.Env("ROLLSERVE_", command=False))
app.command(kube.app)
app.command(run_eval, name="eval")
app.command(commands.delete_policy, name="delete")
app.command(relay)
app.command(verify)
for command in (
    commands.push,
    commands.pull,
    commands.generate,
    commands.status,
    commands.policies,
    commands.rollback,
    commands.pin,
    commands.rollouts,
    commands.episodes,
    commands.abort,
    commands.pause,
    commands.resume,
    results.compare,
    results.report,
):
    app.command(command)


def main() -> None:
    # The SDK's notice of a retry would only repeat the error that follows it.
    logging.getLogger("rollserve").setLevel(logging.ERROR)
    warnings.formatwarning = lambda message, *_, **__: f"rollserve: warning: {message}\n"
    try:
        app()
    except RollserveError as error:
        sys.exit(f"rollserve: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
