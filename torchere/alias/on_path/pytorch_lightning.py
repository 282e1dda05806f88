"""What ``import pytorch_lightning`` finds in a process that was started under the alias."""

from torchere.alias.switch import take_over

take_over(__name__)
