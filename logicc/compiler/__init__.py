"""resolve (names to axes) -> normal (operators) -> spaces (tensor expressions) -> lower -> plan."""
