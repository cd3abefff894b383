"""A Hydra app of your own, with datamod's groups at its root.

python app.py sampler=weighted loader.batch_size=64
python app.py -m sampler=random,backwards seed=0,1
"""

import hydra


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg):
    data = hydra.utils.instantiate(cfg.datamod)
    epoch = [labels.tolist() for _, labels in data.train_dataloader()]
    print(f"{len(epoch)} batches, starting with the labels {epoch[0][:8]}")


if __name__ == "__main__":
    main()
