from logicc.losses.base import Rules


class ExactQueries(Rules):
    pass
