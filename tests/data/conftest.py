import multiprocessing
import warnings

import pytest


@pytest.fixture
def start_child():
    """Runs a function in a forked process, to be capped or killed. Gives the process and a wait for its outcome."""
    context, children = multiprocessing.get_context("fork"), []

    def start(function):
        receiver, sender = context.Pipe(duplex=False)

        def run():
            try:
                sender.send(function())
            except BaseException as error:
                sender.send(error)

        children.append(child := context.Process(target=run))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About threads, none of which the child needs.
            child.start()
        sender.close()

        def outcome():
            """What the function returned or raised, or else the exit code."""
            assert receiver.poll(120), "the child hangs"
            try:
                return receiver.recv()
            except EOFError:
                child.join()
                return child.exitcode

        return child, outcome

    yield start
    for child in children:
        child.kill()
        child.join()


@pytest.fixture
def write(tmp_path):
    def write(content, name="edges.csv"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
