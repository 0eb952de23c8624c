"""A restricted Boltzmann machine learns pictures by contrastive divergence: a loop of Gibbs steps inside each step."""

from pathlib import Path

import numpy as np

from veles_lite import Bool, Repeater, Unit, Workflow
from veles_lite.units import Adam, ContrastiveDivergence, GibbsStep, Loader, RestrictedBoltzmann, load_dataset
from veles_lite.units.unsupervised.image_grid import write_image_grid


class Score(Unit):
    """The validation samples' error after the way to the hidden units and back. It also draws the weights."""

    def __init__(self, rbm: RestrictedBoltzmann, loader: Loader, epochs: int, file: Path) -> None:
        super().__init__()
        self.rbm, self.loader, self.epochs, self.file, self.done, self.squares = rbm, loader, epochs, file, Bool(), 0.0

    def run(self) -> None:
        rbm, loader = self.rbm, self.loader
        x, weights = loader.output.read(), rbm.weights.read()
        back = 0.5 + 0.5 * np.tanh((rbm.output.read() @ weights.T + rbm.visible_bias.read()) / 2)
        self.squares += float(np.square(back - x.reshape(back.shape)).mean(axis=1).sum())
        if loader.pass_ended:
            print(
                f"epoch {loader.epoch}/{self.epochs}  reconstruction RMSE {np.sqrt(self.squares / loader.samples):.4f}"
            )
            side = int(np.sqrt(rbm.hidden))
            shown = weights.T[: side**2] / (2 * np.abs(weights).max()) + 0.5
            write_image_grid(self.file, shown.reshape(side, side, *x.shape[1:]))
            self.done.set(loader.epoch >= self.epochs)
            self.squares = 0.0


def workflow(
    data: str = "digits",
    sheet: Path = Path("boltzmann.png"),
    hidden: int = 64,
    steps: int = 2,
    epochs: int = 20,
    rate: float = 1e-2,
) -> Workflow:
    flow, batches, chain = Workflow(), Repeater(name="batches"), Repeater(name="chain")
    loader = Loader(load_dataset(data, normalize=False, as_images=True).reconstruction(), 32).link_from(batches)
    rbm = RestrictedBoltzmann(hidden).link_from(loader).link_attrs(loader, ("input", "output"))
    learn, score = Unit(name="learn").link_from(rbm), Score(rbm, loader, epochs, sheet).link_from(rbm)
    learn.gate_block, score.gate_block = ~loader.training, loader.training

    gibbs = GibbsStep(rbm, steps).link_from(chain)
    again, gradients = Unit(name="again").link_from(gibbs), ContrastiveDivergence(rbm, gibbs).link_from(gibbs)
    again.gate_block, gradients.gate_block = gibbs.done, ~gibbs.done
    chain.link_from(learn, again)

    optimizer = Adam(rate).link_from(gradients)
    optimizer.parameters = [rbm]
    batches.link_from(flow.start_point, optimizer, score)
    flow.end_point.link_from(score)
    batches.gate_block, flow.end_point.gate_block = score.done, ~score.done
    return flow
