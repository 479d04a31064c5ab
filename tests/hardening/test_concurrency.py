"""Threads, worker processes and the end of the interpreter. Each runs in a process of its own, so a crash shows."""

import textwrap

from ..support import run_python


def test_eight_threads_define_call_switch_and_redefine_at_once():
    source = '''
        import sys, threading, torch, declop
        sys.setswitchinterval(1e-5)
        TEXT = """
        class {name}(declop.Op, namespace="threads"):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x * {factor}
            def cpu(self, x):
                return x * {factor} + 0.5
            def backward(self, grad):
                return grad * {factor}
        """

        def define(name, factor):
            names = {"declop": declop, "torch": torch, "__name__": "library"}
            exec(TEXT.format(name=name, factor=factor), names)
            return names[name]

        first, steady, problems = define("Shared", 1), define("Steady", 2), []

        def work(thread):
            for step in range(60):
                own = define(f"Own{thread}x{step}", thread)
                latest = define("Shared", 1 + (thread + step) % 5)
                for call in (own.apply, first.apply, latest(), torch.ops.threads.shared):
                    x = torch.ones(1, requires_grad=True)
                    y = call(x)
                    y.backward()
                    assert y.item() == x.grad.item() + 0.5, "the kernel of one definition, the backward of another"
                assert own.apply(torch.ones(1)) == thread + 0.5
                name = ("forward", "cpu")[thread % 2]
                with declop.use(steady, name):
                    assert steady.apply(torch.ones(1)) == {"forward": 2, "cpu": 2.5}[name]

        threading.excepthook = lambda failure: problems.append(repr(failure.exc_value))
        threads = [threading.Thread(target=work, args=(thread,)) for thread in range(8)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        print(problems, sum(hasattr(torch.ops.threads, f"own{t}x{s}") for t in range(8) for s in range(60)))
    '''
    assert run_python(source=source).stdout == "[] 480\n"


def test_workers_receive_ops_and_the_interpreter_exits_cleanly(tmp_path):
    script = """
        import atexit, multiprocessing, threading, torch, declop

        class Scale(declop.Op):
            factor: float = 1.0

            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x * self.factor

        def use(op):
            x = torch.ones(1, requires_grad=True)
            return op(x).item(), torch.ops.main.scale(x, factor=op.factor).item(), op

        def define_one_more(_):
            class Late(declop.Op):
                def forward(self, x: torch.Tensor) -> torch.Tensor:
                    return x + 1
            return Late.apply(torch.ones(1)).item()

        if __name__ == "__main__":
            op = Scale(factor=3.0)
            kept = op(torch.ones(1, requires_grad=True))
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(method, pool.map(use, [op]) == [(3, 3, op)], pool.map(define_one_more, [0]))
            atexit.register(lambda: print("at exit", torch.ops.main.scale(torch.ones(1), factor=2.0).item()))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = run_python(tmp_path / "script.py", fresh=True)
    assert done.stdout.splitlines() == ["fork True [2.0]", "spawn True [2.0]", "at exit 2.0"]
    assert "Error" not in done.stderr and "Exception" not in done.stderr


def test_a_fork_while_another_thread_defines_an_op_leaves_the_child_able_to_define():
    source = """
        import os, signal, threading, time, torch, declop
        from declop._dispatch import registry

        def hold():
            with registry.lock:
                held.set()
                time.sleep(0.3)

        held = threading.Event()
        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            signal.alarm(20)
            class Late(declop.Op):
                def forward(self, x: torch.Tensor) -> torch.Tensor:
                    return x + 1
            os._exit(int(Late.apply(torch.ones(1))))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(source=source).stdout == "2\n"
