"""Train a model on the data that the config describes.

    python train.py sampler=weighted loader.batch_size=64
    python train.py -m sampler=random,weighted loader.batch_size=32,64
    python train.py --help

To train your own way, start from the DataModule:

    data = datamod.DataModule.from_config(datamod.compose(["sampler=weighted"]))
    lightning.Trainer().fit(MyModel(data.info.num_classes), data)
"""

import sys

from datamod.cli import train

if __name__ == "__main__":
    train(sys.argv[1:])
