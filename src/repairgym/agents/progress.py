from repairgym.harness.progress import Progress as Progress, Tally as Tally
