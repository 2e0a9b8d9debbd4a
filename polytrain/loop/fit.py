"""The training loop, and what opens and closes one call of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

from polytrain.data.iterables import workers
from polytrain.distributed.progress import tick
from polytrain.errors import PolytrainError
from polytrain.hooks.base import FitOptions
from polytrain.hooks.runner import HookRunner, claim
from polytrain.loop import interrupts, snapshots
from polytrain.loop.assembly import assemble_hooks
from polytrain.loop.feeding import Feed
from polytrain.loop.interrupts import CtrlC
from polytrain.loop.plan import FitPlan, check_options
from polytrain.loop.run import Run
from polytrain.loop.stepping import take_step
from polytrain.loop.stored_run import StoredRun
from polytrain.loop.validation import Evaluations
from polytrain.state import Due, Report, Result, Status
from polytrain.step import splitting
from polytrain.trackers.base import Tracker
from polytrain.utils import streams


def fit(run: Run, data: object, val: object, options: FitOptions, trackers: Sequence[Tracker]) -> Result:
    with CtrlC(run.strategy.processes) as ctrl_c, run.watching(options.hooks):
        claim(options.hooks, run.state.trainer)
        for hook in list(options.hooks):
            hook.before_fit(run.state, options)
        check_options(options)
        run.program.conventions.require("fit", run.program.micro_batches * run.replicas)
        if val is not None:
            run.program.conventions.require("evaluate")
        with run.model_scope.call(training=True), run.given_settings.fitting():
            train = run.training_data(data, options)
            validation = {
                name: run.open_data(part, f"The {name} data", options.batch_size)
                for name, part in _by_name(val).items()
            }
            plan = FitPlan(run.state, options, train, validation)
            return Fit(run, plan, ctrl_c).execute(trackers)


def _by_name(val: object) -> Mapping[str, object]:
    """A dict of arrays is one data set, as a model that computes its own loss takes it."""
    if isinstance(val, Mapping) and not (val and all(hasattr(part, "ndim") for part in val.values())):
        return val
    return {} if val is None else {"val": val}


class Fit:
    """Making one tries the data, the model and the hooks. No file is touched before `execute`."""

    def __init__(self, run: Run, plan: FitPlan, ctrl_c: CtrlC) -> None:
        self._run, self._plan, self._state, self._ctrl_c = run, plan, run.state, ctrl_c
        self._takes_signals = plan.store is not None or ctrl_c.is_active
        self._stored = StoredRun(run, plan)
        self._hooks = HookRunner(run.state, self._read_device)
        self._evaluations = Evaluations(run, plan, self._hooks, self._takes_signals)
        self._hooks.install(assemble_hooks(run, plan, self._hooks, self._evaluations, self._stored))
        self._feed = Feed(run.state, plan, ctrl_c)
        with self._explaining_out_of_memory():
            self._evaluations.preflight()

    def _train(self) -> None:
        """The loop."""
        state, strategy, program = self._state, self._run.strategy, self._run.program
        schedule, triggers = self._plan.schedule, self._plan.triggers
        for hook in self._hooks:
            hook.on_start(state)
        tick()
        self._synchronise(triggers.at_start())
        while not state.should_stop:
            self._stored.commit_if_advanced()
            if (batch := self._feed.next()) is None:
                self._without_batch()
                continue
            state.phase = schedule.phase(state.step)
            take_step(strategy, program, batch, schedule.rates(state.step), state.phase)
            self._feed.advance(batch)
            was_read = self._hooks.after_step()
            if due := triggers.after_step(was_read):
                self._synchronise(self._with_epochs_end(due))
        for hook in self._hooks:
            hook.on_end(state)

    def _synchronise(self, due: Due) -> None:
        """A sync point. All replicas reach it at the same step, with the same things due."""
        state, evaluations = self._state, self._evaluations
        self._read_device()
        due = evaluations.collect_scores(due)
        if evaluating := due.evaluate and state.evaluates:
            evaluations.evaluate(due)
            due = self._plan.triggers.agree(due)
        # The line of an evaluation that was cut short is written by the resumed run, with its scores.
        if (evaluating or due.log) and not evaluations.was_cut_short:
            self._run.logger.add_training(self._run.statistics, self._plan.schedule)
            for hook in self._hooks:
                hook.before_log(state)
            self._run.logger.write_line()
        state.due = evaluations.collect_scores(due) if state.should_stop else due
        for hook in self._hooks:
            hook.after_sync(state)

    def _read_device(self) -> Report:
        self._run.statistics.read(self._state, self._plan.schedule.lr(max(self._state.step - 1, 0)))
        return self._run.statistics.report

    def _without_batch(self) -> None:
        """The loader has shown only now that its epoch has ended, or a signal has ended its workers."""
        due = self._plan.triggers.agree(Due()) if self._feed.has_failed else self._end_epoch(Due())
        if due != Due():
            self._synchronise(due)

    def _with_epochs_end(self, due: Due) -> Due:
        """Adds what the end of an epoch makes due, so that a step has one line in the log and one checkpoint."""
        may_look = (due.log or due.save) and not (due.evaluate or self._state.should_stop)
        return self._end_epoch(due) if may_look and self._feed.ends_unannounced() else due

    def _end_epoch(self, due: Due) -> Due:
        if self._run.program.objective.logs_epoch_means:
            self._read_device()
        self._state.end_epoch()
        self._hooks.after_step(epochs_only=True)
        return self._plan.triggers.after_epoch(due)

    def execute(self, trackers: Sequence[Tracker]) -> Result:
        """Open the run, train, and close it however that ends."""
        run, plan, state, ctrl_c = self._run, self._plan, self._state, self._ctrl_c
        ctrl_c.hold()
        with ExitStack() as stack:
            stack.enter_context(streams.surviving_closed_output())
            stack.callback(self._stored.release)
            for source in plan.sources.values():
                stack.callback(source.close)
            self._begin()
            if self._takes_signals:
                stack.enter_context(interrupts.interrupting(state, ctrl_c, can_save=plan.store is not None))
                stack.enter_context(workers.ignoring_signals())
            stack.enter_context(self._feed.reading())
            stack.enter_context(self._explaining_out_of_memory())
            with self._stored.recording(), closing(run.logger), closing(self._hooks), self._noting_status():
                self._stored.write_start()
                run.logger.open(trackers)
                run.last_plan = plan
                self._train()
            signal, was_idle = self._agree_on_ending()
        if signal is not None:
            raise interrupts.announce(signal, state)
        if ctrl_c.presses and state.status is Status.INTERRUPTED:
            raise KeyboardInterrupt
        run.end_fit(self._hooks)
        return Result(state.step, dict(state.metrics), list(state.history), state.status, was_idle)

    def _agree_on_ending(self) -> tuple[int | None, bool]:
        """The signal that any process has had, and whether the stored run was left as it was."""
        if self._plan.store is None:
            return None, False
        # A signal that came as the run ended is meant for the whole program, which may have more to do.
        signal = self._state.due.signal or self._state.requests.signal
        signals, idle = zip(*self._run.strategy.gather((signal, self._stored.is_provisional)), strict=True)
        return next(filter(None, signals), None), any(idle)

    def _begin(self) -> None:
        """Go on from the Trainer's last `fit`, or from a checkpoint."""
        run, plan, state = self._run, self._plan, self._state
        run.begin_fit(plan, self._hooks)
        if (checkpoint := self._stored.open()) is not None:
            self._evaluations.load_state_dict({})
            snapshots.restore(run, plan, self._hooks, *checkpoint)
            self._stored.note_resumed(checkpoint[0])
        run.strategy.initialise()
        state.folder = plan.folder if state.is_chief else None
        state.out = None if state.folder is None else state.folder.path
        state.first_step, state.last_step = state.step, plan.triggers.last_step()

    @contextmanager
    def _noting_status(self) -> Iterator[None]:
        state = self._state
        state.status, state.error = Status.RUNNING, None
        try:
            yield
        except BaseException as error:
            state.status, state.error = Status.FAILED, self._run.recorded_error(error)
            raise
        if self._evaluations.is_unfinished or not (state.due.finish or state.due.stop):
            state.status = Status.INTERRUPTED
        else:
            state.status = Status.FINISHED if state.due.finish else Status.STOPPED

    @contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._run.strategy.is_out_of_memory(error):
                raise
            program = self._run.program
            advice = (
                f", in work that a smaller batch does not shrink. {splitting.OTHER_WAYS}"
                if program.auto_accumulate is not None
                else f'. Set accumulate={2 * program.accumulate} or "auto", which takes each batch in smaller parts '
                'and gives the same update, or use precision="bf16" or smaller inputs.'
            )
            raise PolytrainError(f"The device ran out of memory at step {self._state.step}{advice}") from error
