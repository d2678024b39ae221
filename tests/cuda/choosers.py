"""Stand-ins for the tuner, whose own choice on small inputs is always the first candidate."""


class Nth:
    def __init__(self, n):
        self._n = n

    def choose(self, kernel, rows, candidates, sample, timed):
        return list(candidates.values())[self._n % len(candidates)]


class Each:
    def choose(self, kernel, rows, candidates, sample, timed):
        return lambda *arguments: [run(*arguments) for run in candidates.values()][-1]


class Named:
    def __init__(self, name):
        self._name = name

    def choose(self, kernel, rows, candidates, sample, timed):
        return candidates[self._name]
