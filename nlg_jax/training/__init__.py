"""The training loop, which is shared by all models and objectives.

`api.train` validates the config and locks the workdir. `trainer.Trainer` then passes batches from
`data_loader` to `train_step.TrainStep`, which computes gradients with `loss.LossComputer` and
applies them with the `optimizer`.
"""
