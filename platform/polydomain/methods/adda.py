"""Adversarial discriminative domain adaptation (Tzeng, Hoffman, Saenko and Darrell, 2017)."""

from polydomain.methods.adversarial import Adversarial, gan_loss


class Adda(Adversarial):
    tied = False
    replayable = True
    encoder_loss = staticmethod(gan_loss)
