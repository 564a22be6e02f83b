"""The adversarial softmax of Wang, Gong and Liu (2019), and the models trained with it."""
