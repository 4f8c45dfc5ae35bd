"""Data-parallel attention: each group of ranks has its own requests, pools and supervisor.

SGLang would join its processes by loopback TCP ports, which take pickles from anyone who can reach
them. Here they use Unix sockets, as they do with one group.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import zmq
from sglang.srt import server_args
from sglang.srt.managers import data_parallel_controller as controllers
from sglang.srt.managers.io_struct import SetInternalStateReq
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.network import get_zmq_socket

from kvseal.engines.launch import fatal
from kvseal.engines.sglang.patches import API_SERVER, CONTROLLER, SCHEDULER
from kvseal.engines.sglang.settings import SGLANG


def install_in_server(engine: Any) -> None:
    API_SERVER.replace(server_args, "attn_dp_enabled_of", lambda _: False)
    API_SERVER.replace(engine, "run_data_parallel_controller_process", run_controller)


def run_controller(**kwargs: Any) -> None:
    """The process that passes the API process's messages on to the groups."""
    with fatal.recording(), SGLANG.hooking("data-parallel controller"):
        controller = controllers.DataParallelController
        CONTROLLER.replace(controller, "launch_dp_attention_schedulers", _launch)
        CONTROLLER.wrap(controller, "send_control_message", _send_ours_to_all)
    controllers.run_data_parallel_controller_process(**kwargs)


def install_in_scheduler(receiver: type) -> None:
    SCHEDULER.wrap(receiver, "_split_work_and_control_reqs", _keep_ours_among_the_requests)


def _launch(controller: Any, settings: Any, ports: Any) -> None:
    names = [f"{ports.scheduler_input_ipc_name}-{n}" for n in range(get_parallel().num_dp_ranks)]
    controller.workers = [get_zmq_socket(controller.context, zmq.PUSH, one) for one in names]

    def of_group(_: Any, group: int, __: Any) -> Any:
        return dataclasses.replace(ports, scheduler_input_ipc_name=names[group])

    CONTROLLER.replace(server_args.PortArgs, "init_new", of_group)
    controller.launch_tensor_parallel_group(settings, ports, 0, None)


def _send_ours_to_all(send: Callable[..., None], controller: Any, message: Any) -> None:
    if isinstance(message, SetInternalStateReq):
        controller.send_to_all_workers(message)
    else:
        send(controller, message)


def _keep_ours_among_the_requests(split: Any, receiver: Any, messages: list[Any]) -> Any:
    """SGLang would handle a policy after the requests that were sent behind it."""
    _, control = split(receiver, [m for m in messages if not isinstance(m, SetInternalStateReq)])
    apart = set(map(id, control))
    return [one for one in messages if id(one) not in apart], control
