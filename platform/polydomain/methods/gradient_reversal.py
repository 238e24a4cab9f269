"""Gradient reversal, or DANN (Ganin and Lempitsky, 2015)."""

from polydomain.methods.adversarial import Adversarial, minimax_loss


class GradientReversal(Adversarial):
    tied = True
    replayable = True
    encoder_loss = staticmethod(minimax_loss)
