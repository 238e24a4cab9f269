"""The stages that a patch head has in place of pretraining, embedding, discovery and adaptation."""
