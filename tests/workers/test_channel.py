import os
import socket

import pytest

from loader_server.workers.channel import Channel, decode
from tests.support.job_worker import Reply


@pytest.mark.parametrize("piece", [1, 7, 40, 1000])
def test_messages_arrive_whole_however_the_socket_cuts_them(piece):
    sent = [Reply(["a" * at], at, payload=os.urandom(at * 9)) for at in range(12)]
    (sender, tap), (feed, receiver) = socket.socketpair(), socket.socketpair()
    with sender, tap, feed, receiver:
        for message in sent:
            Channel(sender).send(message)
        data, channel, frames = tap.recv(1 << 16), Channel(receiver), []
        for start in range(0, len(data), piece):
            feed.send(data[start : start + piece])
            while arrived := channel.receive(wait=False):
                frames += arrived
        assert [decode(frame, Reply) for frame in frames] == sent
        feed.close()
        with pytest.raises(ConnectionError):
            channel.receive()
