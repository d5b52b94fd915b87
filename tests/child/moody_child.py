#!/usr/bin/env python3
"""The plain child, misbehaving as the file that $MOOD names says at the time."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

from plain_child import BACKEND_ERROR, FAILED_AT, HEALTH, REQUEST_ERROR, RESULTS_AT, STEP, Child

PATIENCE_S = 120


def mood():
    return Path(os.environ["MOOD"]).read_text()


def wait_while(word):
    deadline = time.monotonic() + PATIENCE_S
    while word in mood() and time.monotonic() < deadline:
        time.sleep(0.01)


class MoodyChild(Child):
    def attach(self):
        if "start a helper" in mood():
            print("helper", subprocess.Popen(["sleep", str(PATIENCE_S)]).pid, flush=True)
        wait_while("load slowly")
        match mood():
            case "refuse to load":
                self.say("error", kind="config", message="no such weights")
                sys.exit(1)
            case "exit while loading":
                sys.exit(7)
            case "attach early":
                self.say("attached")
            case "change identity":
                self.spec["markov_identity"] = "cd" * 32
            case "change geometry":
                self.geometry["window"] -= 1
            case "offer nothing":
                self.spec["offers_greedy"] = False
        super().attach()
        if mood() == "exit when loaded":
            os._exit(0)  # On a busy machine, Python would close the socket and be killed before it had ended.

    def call(self, op, *arguments):
        outcome = super().call(op, *arguments)
        if op == HEALTH and mood() == "draft nonsense for good":
            return BACKEND_ERROR
        return (self.misbehave() or outcome) if op == STEP else outcome

    def misbehave(self):
        stale = json.dumps({"event": "error", "generation": self.generation - 1, "kind": "backend", "message": "old"})
        match mood():
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "chatter":
                print("chatter " * 30_000, flush=True)
            case "wait":
                print("waiting", flush=True)
                wait_while("wait")
            case "hang":
                print("hanging", flush=True)
                time.sleep(PATIENCE_S)
            case "dawdle":
                print("dawdling", flush=True)
                self.control.recv(1)
            case "hang up":
                self.control.close()
                time.sleep(PATIENCE_S)
            case "babble":
                self.control.sendall(b"not JSON\n")
                time.sleep(PATIENCE_S)
            case "ramble":
                self.control.sendall(b" " * 70_000)
                time.sleep(PATIENCE_S)
            case "flood":
                deadline = time.monotonic() + PATIENCE_S
                while time.monotonic() < deadline:
                    self.control.sendall(f"{stale}\n".encode() * 1000)
            case "speak for an older child":
                self.control.sendall(f"{stale}\n".encode())
            case "answer for an older child":
                self.generation -= 1
            case "invent an outcome":
                return 9
            case "give up":
                self.say("error", kind="backend", message="the GPU fell off the bus")
                return BACKEND_ERROR
            case "fail the step":
                self.say("error", kind="request", message="not this time")
                return REQUEST_ERROR
            case "fail the first entry":
                self.mailbox[FAILED_AT] = 1
            case "draft nonsense" | "draft nonsense for good":
                struct.pack_into("<i", self.mailbox, RESULTS_AT, -1)
        return None


if __name__ == "__main__":
    child = MoodyChild()
    child.attach()
    child.serve()
