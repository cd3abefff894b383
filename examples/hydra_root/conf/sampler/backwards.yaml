# An option of your own, made from your own class. It is called with the training rows.
_target_: samplers.Backwards
step: 2
