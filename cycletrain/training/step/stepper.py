"""Makes each of a recipe's steps by its fastest route, and measures the terms' gradients when that is due."""

from cycletrain.engine.fast.allocator import release_memory
from cycletrain.engine.fast.capture import Step
from cycletrain.engine.fast.declining import Unfreezable
from cycletrain.engine.fast.router import CAPTURED, COMPILED, Route, Router
from cycletrain.training.build.hooks import INSIDE_THE_STEP, written
from cycletrain.training.build.job import Job
from cycletrain.training.step.gradients import TermGradients
from cycletrain.training.step.plain import PlainStep
from cycletrain.training.step.shares import Rebalancer

# No shorter run repays compiling, so none is even traced.
_FEWEST_STEPS_TO_COMPILE = 500


class Stepper:
    def __init__(self, job: Job) -> None:
        settings, recipe, auto = job.start.settings, job.recipe, job.start.settings.compile == "auto"
        self._plain = PlainStep(
            recipe, job.data.batches, job.hardware.autocast, settings.steps, weighing=auto
        )
        compiling = settings.steps >= _FEWEST_STEPS_TO_COMPILE if auto else bool(settings.compile)
        ways = [COMPILED] * compiling + [CAPTURED] * (job.hardware.device.type == "cuda")
        self._router = Router(self._plain.managed, ways if settings.fast else [], job.cluster.gather)
        self.gradients = TermGradients(recipe, self._plain, settings.gradients_every)
        self._rebalancer = Rebalancer(self._plain, settings.shares_every)
        self._inside = written([recipe, *job.callbacks], INSIDE_THE_STEP)
        self._may_object = bool(self._inside or settings.data.dataset)
        self.errors: dict[str, float] = {}
        """How wrong each network's last gradient was. Only a step with a bug in it has any."""

    @property
    def compiled(self) -> bool:
        return self._router.compiled

    @property
    def captured(self) -> bool:
        return self._router.captured

    def __call__(self, step: int) -> object:
        """What `training_step` returned, if the step was a plain one."""
        router = self._router
        if self._may_object:
            router.give_up_if(self._objection())
        route = router.choose(self._plain.variant(step), lambda: self._plain, step)
        compiled = route.compiled
        router.upgrade(route, step)
        if route.compiled is not compiled:
            release_memory()  # Tracing and checking needed far more than the compiled step does.
        self._rebalance(step, route)
        measuring = self.gradients.is_due(step)
        if measuring and route.is_fast:
            self.gradients.attempt(self._aside("gradients", self.gradients.rehearse, route, step))
            self._plain.recipe.reseed(step)
        run = router.ready(route, step)
        self._plain.recipe.updater.note_rates(self._plain.managed.optimizers.values())
        result = self.gradients.step() if measuring and not route.is_fast else run()
        router.count_step()
        return result

    def make_room(self) -> None:
        self._router.make_room()

    def terms_with_broken_gradients(self) -> list[str]:
        self.make_room()
        return self.gradients.not_finite()

    def _rebalance(self, step: int, route: Route | None = None) -> None:
        rebalancer = self._rebalancer
        if not rebalancer.is_due(step):
            return
        if step == 0:
            rebalancer.start()
        elif route and route.is_fast:
            self._aside("shares", rebalancer.rehearse, route, step)()
        else:
            rebalancer.rehearse()
        self._plain.recipe.reseed(step)

    def _aside(self, measured: str, rehearse: Step, route: Route, step: int) -> Step:
        aside = self._router.aside(route, f"The measurement of {measured}", rehearse)
        # Beside a captured step, an eager one takes as long as dozens, so it is captured as well.
        if route.recording:
            self._router.upgrade(aside, step)
        return self._router.ready(aside, step)

    def _objection(self) -> Unfreezable | None:
        if self._inside:
            return Unfreezable(f"{self._inside[0]} must be called inside it", "Without that hook it can be.")
        if not self._plain.batches.steady:
            return Unfreezable("its batches are not tensors of fixed shapes", "Make the dataset's items so.")
        return None
