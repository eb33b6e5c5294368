"""The lark grammars, installed as `logicc.grammar`."""
