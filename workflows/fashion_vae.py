"""A variational autoencoder of Fashion-MNIST, with a layer and a loss of its own."""

from veles_lite import ops
from veles_lite.units import Adam, Cosine, FullyConnected, Layer, Loss, Relu, Training, load_dataset


class Latent(Layer):
    """Draws each sample's code from a normal distribution that it computes. Evaluation takes the mean."""

    def __init__(self, size: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.moments = FullyConnected(2 * size)

    def forward(self, x: ops.Value) -> ops.Value:
        mean, log_variance = ops.split(self.moments(x), 2, axis=-1)
        self.add_loss("kl", 0.5 * ops.sum(mean**2 + ops.exp(log_variance) - 1 - log_variance, axis=-1))
        return mean + ops.exp(log_variance / 2) * ops.normal(mean.shape) if self.training else mean


class Bernoulli(Loss):
    """The cross-entropy of a whole picture, in nats."""

    def forward(self, logits: ops.Value, picture: ops.Value) -> ops.Value:
        return ops.sum(ops.softplus(logits) - logits * picture.reshape(logits.shape), axis=-1)

    def predict(self, logits: ops.Value) -> ops.Value:
        return ops.sigmoid(logits)


def layers(hidden: int = 400, latent: int = 20, pixels: int = 28 * 28) -> list[Layer]:
    return [FullyConnected(hidden), Relu(), Latent(latent), FullyConnected(hidden), Relu(), FullyConnected(pixels)]


def workflow(
    data: str = "fashion-mnist", epochs: int = 20, latent: int = 20, rate: float = 2e-3, batch_size: int = 128
) -> Training:
    pictures = load_dataset(data).reconstruction()
    network = layers(latent=latent, pixels=pictures.train.x[0].size)
    return Training(pictures, network, Bernoulli(), Adam(Cosine(rate)), epochs=epochs, batch_size=batch_size)
