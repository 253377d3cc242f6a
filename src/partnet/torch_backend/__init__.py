"""Running a network in torch: device and precision selection, optimized variants and checkpoint loading."""
