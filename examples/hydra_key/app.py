"""A Hydra app of your own, with datamod's groups under the key `data`.

python app.py data/sampler=weighted data.loader.batch_size=64
python app.py -m data/sampler=random,softened
"""

import hydra
import lightning
import torch
from hydra.core.hydra_config import HydraConfig


class Classifier(lightning.LightningModule):
    def __init__(self, num_classes, lr):
        super().__init__()
        self.layer, self.lr = torch.nn.Linear(64, num_classes), lr

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(images.flatten(1)), labels)

    def validation_step(self, batch):
        images, labels = batch
        is_right = self.layer(images.flatten(1)).argmax(1) == labels
        self.log("val/acc", is_right.float().mean(), batch_size=len(is_right), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg):
    lightning.seed_everything(cfg.seed)
    data = hydra.utils.instantiate(cfg.data)
    trainer = lightning.Trainer(
        default_root_dir=HydraConfig.get().runtime.output_dir, **cfg.trainer
    )
    trainer.fit(Classifier(data.info.num_classes, **cfg.model), data)
    print(f"val/acc {trainer.callback_metrics['val/acc']:.3f}")


if __name__ == "__main__":
    main()
