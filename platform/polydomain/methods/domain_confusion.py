"""Domain confusion (Tzeng, Hoffman, Darrell and Saenko, 2015)."""

from polydomain.methods.adversarial import Adversarial, confusion_loss


class DomainConfusion(Adversarial):
    tied = True
    replayable = True
    encoder_loss = staticmethod(confusion_loss)
