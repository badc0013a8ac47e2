description: Without ZeRO, a state that is a tensor subclass loads again.
optimizer: {type: "wrapped_state:HalvedMomentum"}
phases:
  - {zero: 0, dp: 1, steps: 2}
  - {zero: 0, dp: 1, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: At ZeRO-0 a checkpoint does not load if the optimizer's state is a tensor subclass, as torchao's is.
  versions: ">=0.18.2,<=0.20.3"
  error: Callable map_location not supported
  unless: wrapped-tensors
