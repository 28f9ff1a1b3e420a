"""Checks a launcher's call in a local job, as it is made, for signs of other machines."""

from collections.abc import Mapping

from paceline.protocol.commands.multi_node import check_nodes, check_started_once, node_options
from paceline.protocol.commands.torchrun import TorchrunError

from .context import Context
from .launch.program import Program


def refusal_of(context: Context, program: Program, env: Mapping[str, str]) -> str:
    """`env` holds the variables of the call that are the user's own."""
    order = context.order()
    job = order["wiring"].get("one_machine")
    nodes = node_options(program.torchrun, env) if program.torchrun else program.nodes
    if not job or not nodes:
        return ""
    # Every round has a first replica, and that replica's refusal ends the round for all.
    index = int(order["wiring"]["variables"]["PACELINE_INDEX"])
    own_ranks = (0, index) if order["place"]["group_rank"] == 0 else None
    try:
        check_started_once(env)
        check_nodes(nodes, job, own_ranks)
    except TorchrunError as error:
        return str(error)
    return ""
