"""A self-organizing map of pictures. It draws its prototypes, among which neighbours look alike."""

from pathlib import Path

import numpy as np

from veles_lite import Array, BadFormatError, Bool, Repeater, Unit, Workflow
from veles_lite.units import KohonenMap, KohonenTrainer, Loader, load_dataset
from veles_lite.units.unsupervised.image_grid import write_image_grid


class Score(Unit):
    """The validation samples' mean distance to their prototypes, and how often the next nearest is no neighbour."""

    def __init__(self, som: KohonenMap, loader: Loader, epochs: int) -> None:
        super().__init__()
        self.som, self.loader, self.epochs, self.done, self.sums = som, loader, epochs, Bool(), np.zeros(2)

    def run(self) -> None:
        loader, grid = self.loader, self.som.output.shape[1:]
        squares = self.som.output.read().reshape(-1, np.prod(grid))
        nearest = np.array(np.unravel_index(squares.argsort(axis=1)[:, :2], grid))
        self.sums += np.sqrt(squares.min(axis=1)).sum(), (np.ptp(nearest, axis=2).max(axis=0) > 1).sum()
        if loader.pass_ended:
            (distance, apart), self.sums = self.sums / loader.samples, np.zeros(2)
            print(
                f"epoch {loader.epoch}/{self.epochs}  quantization error {distance:.4f}  topographic error {apart:.1%}"
            )
            self.done.set(loader.epoch >= self.epochs)


class Drawing(Unit):
    THREADED = True  # training goes on while the file is written
    weights: Array

    def __init__(self, file: Path, picture: tuple[int, ...]) -> None:
        super().__init__()
        self.file, self.picture = file, picture

    def run(self) -> None:
        write_image_grid(self.file, self.weights.read().reshape(*self.weights.shape[:2], *self.picture))


def workflow(data: str = "digits", sheet: Path = Path("kohonen.png"), side: int = 12, epochs: int = 20) -> Workflow:
    pictures = load_dataset(data, normalize=False, as_images=True).reconstruction()
    if pictures.train.x.shape[3] not in (1, 3):
        raise BadFormatError(f"{data} must hold pictures of one or three channels.")
    flow, repeater, loader = Workflow(), Repeater(), Loader(pictures, 32)
    som = KohonenMap(side, side).link_from(loader.link_from(repeater)).link_attrs(loader, ("input", "output"))
    trainer = KohonenTrainer(som, epochs * loader.steps_per_epoch, radius=(side / 3, 0.7)).link_from(som)
    score = Score(som, loader, epochs).link_from(som)
    trainer.gate_block, score.gate_block = ~loader.training, loader.training
    drawing = Drawing(sheet, pictures.train.x.shape[1:]).link_from(score).link_attrs(som, "weights")
    drawing.gate_block = ~loader.pass_ended
    repeater.link_from(flow.start_point, trainer, score)
    flow.end_point.link_from(score)
    repeater.gate_block, flow.end_point.gate_block = score.done, ~score.done
    return flow
