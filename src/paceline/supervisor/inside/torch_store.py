"""Serves PyTorch's rendezvous store, as torchrun's agent does, so that it outlasts every rank.

Standard input is a socket on which each round's listening socket arrives.
"""

import os
import socket

from torch.distributed import TCPStore

control = socket.socket(fileno=0)
store = None
while fds := socket.recv_fds(control, 1, 1)[1]:
    listener = socket.socket(fileno=fds[0])
    host, port = listener.getsockname()[:2]
    store = TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
os._exit(0)
