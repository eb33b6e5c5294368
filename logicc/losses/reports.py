from logicc.losses.base import Rules


class Reporting(Rules):
    pass
