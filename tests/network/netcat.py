"""``netcat.py HOST PORT [LOG WORD...]``: a proxy_command that reaches only loopback."""

import os
import socket
import sys
import threading


def upload(far):
    while data := os.read(0, 1 << 16):
        far.sendall(data)
    os._exit(0)


def main(host, port, log=os.devnull, *words):
    with open(log, "a") as file:
        print(os.getpid(), *words, file=file)
    if not host.startswith("127."):
        sys.exit("no route to host")
    far = socket.socket()
    if far.connect_ex((host, int(port))):
        sys.exit("connection refused")
    print("\nStarting session with SessionId: as-aws-does", flush=True)
    threading.Thread(target=upload, args=(far,), daemon=True).start()
    while data := far.recv(1 << 16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
