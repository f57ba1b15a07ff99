from nbcpu.recording.sampler.watch import watch as watch  # MOVED
