"""The tensor side of training: a model, its optimizer and its processes. `settings` alone loads no torch."""
