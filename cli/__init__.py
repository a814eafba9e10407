"""The commands: parse, call the library, print. They import the library late, so that --help is quick."""
