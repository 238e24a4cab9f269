"""Deep CORAL: matching covariances (Sun and Saenko, 2016)."""

from torch import Tensor

from polydomain.methods.penalty import Penalized


class Coral(Penalized):
    def penalty(self, source: Tensor, target: Tensor) -> Tensor:
        return (source.T.cov() - target.T.cov()).square().mean() / 4
