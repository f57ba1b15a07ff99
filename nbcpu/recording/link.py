from nbcpu.recording.client.link import Link as Link  # MOVED
