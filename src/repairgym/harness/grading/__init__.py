"""From a patch to its verdict and reward: the rules, and the checks that a pass must survive."""
