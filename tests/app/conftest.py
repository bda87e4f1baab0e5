from tests.command import command as command
