"""Runs cases in other processes, so that a crash or a hang is the outcome of one case and not the end of the run.

A job is a generator that gets an outcome with `yield from outcome_of(case)`. Each job has one worker, and `run_jobs`
resumes it when that worker answers. There are no threads, which keeps forking safe.
"""

import faulthandler
import itertools
import logging
import multiprocessing
import signal
from multiprocessing.connection import wait

import torch
from torch.autograd import forward_ad

from .case import Outcome
from .compare import check_oracle, compare

CASES_PER_PROCESS = 1000  # torch never frees some of what defining and compiling an op allocates


def outcome_of(case):
    """Checking the oracle is slow, so only failures get it: in a request of its own, which the failure cannot spoil."""
    outcome = yield compare, case
    if outcome.status != "failed":
        return outcome
    oracle = yield check_oracle, case
    if oracle.status == "discarded":
        return oracle
    if oracle.status == "failed" and not oracle.reason.startswith("the worker exits"):
        return Outcome("discarded", f"with plain torch, {oracle.reason}")
    return outcome


def _has_dual_level():
    """An error inside a compiled `jvp` leaves its level open in C++, while Python takes it for closed."""
    try:
        with forward_ad.dual_level():
            return False
    except RuntimeError:
        return True


def _thread_state():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    levels = torch._C._functorch.get_dynamic_layer_stack_depth(), forward_ad._current_level, _has_dual_level()
    hooks = torch._C._autograd._saved_tensors_hooks_is_enabled()
    return f"{keys=}, {modes=}, {levels=}, {hooks=}, grad={torch.is_grad_enabled()}"


def _serve(connection, parents_end, timeout, verbose):
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if verbose:
        faulthandler.enable()
    else:
        logging.disable(logging.CRITICAL)
    initial_state = _thread_state()
    for served in itertools.count(1):
        try:
            stage, case = connection.recv()
        except EOFError:
            return
        signal.alarm(timeout)  # no handler is installed, so this also ends a hang in C++
        try:
            outcome = stage(case)
        except Exception as error:
            raise RuntimeError(f"The comparison itself has failed on seed {case.seed}: {case}") from error
        signal.alarm(0)
        # An error may leave a mode or a dispatch key behind, and the next case must not depend on that.
        is_clean = _thread_state() == initial_state
        if not is_clean and outcome.status in ("compared", "refused"):
            outcome = Outcome("failed", "the thread's state is left changed", f"{initial_state}\n{_thread_state()}")
        connection.send((outcome, is_clean and served < CASES_PER_PROCESS))


class Worker:
    def __init__(self, timeout, verbose):
        self.options, self.process = (timeout, verbose), None

    def submit(self, stage, case):
        if self.process is None:
            # A fork saves the seconds that the imports take, but an accelerator does not survive one.
            context = multiprocessing.get_context("fork" if case.device == "cpu" else "spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, self.connection, *self.options))
            self.process.start()
            theirs.close()
        self.connection.send((stage, case))

    def receive(self):
        try:
            outcome, is_reusable = self.connection.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            outcome, is_reusable = Outcome("failed", _describe_exit(self.process.exitcode)), False
        if not is_reusable:
            self.stop()
        return outcome

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None


def _describe_exit(code):
    if code >= 0:
        return f"the worker exits with status {code}"  # an exception in this package, whose traceback was printed
    return f"the process dies ({'timeout' if code == -signal.SIGALRM else signal.Signals(-code).name})"


def run_jobs(jobs, timeout, verbose=False):
    workers = {Worker(timeout, verbose): job for job in jobs}

    def advance(worker, outcome):
        try:
            worker.submit(*workers[worker].send(outcome))
        except StopIteration:
            worker.stop()
            del workers[worker]

    try:
        for worker in list(workers):
            advance(worker, None)
        while workers:
            ready = wait([worker.connection for worker in workers])
            for worker in [worker for worker in workers if worker.connection in ready]:
                advance(worker, worker.receive())
    finally:
        for worker in workers:
            worker.stop()
