"""MovieLens 1M. A sample is a user's four ids, a film's id, genres and title, and the rating."""

from __future__ import annotations

import functools
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from unpadded.fluid.decorators import Reader
from unpadded.fluid.paddle.dataset.common import cached

age_table = [1, 18, 25, 35, 45, 50, 56]


@dataclass
class MovieInfo:
    index: int
    categories: list[str]
    title: str

    def value(self) -> list[Any]:
        genres, words = movie_categories(), get_movie_title_dict()
        title = [words[word] for word in self.title.lower().split()]
        return [self.index, [genres[name] for name in self.categories], title]


@dataclass
class UserInfo:
    index: int
    is_male: bool
    age: int
    job_id: int

    def value(self) -> list[Any]:
        return [self.index, int(not self.is_male), self.age, self.job_id]


@functools.cache
def movie_info() -> dict[int, MovieInfo]:
    return {
        int(index): MovieInfo(int(index), genres.split("|"), re.sub(r"\(\d+\)$", "", title))
        for index, title, genres in _table("movies")
    }


@functools.cache
def user_info() -> dict[int, UserInfo]:
    return {
        int(index): UserInfo(int(index), gender == "M", age_table.index(int(age)), int(job))
        for index, gender, age, job, _ in _table("users")
    }


@functools.cache
def movie_categories() -> dict[str, int]:
    return _numbered(name for movie in movie_info().values() for name in movie.categories)


@functools.cache
def get_movie_title_dict() -> dict[str, int]:
    return _numbered(w for movie in movie_info().values() for w in movie.title.lower().split())


def max_movie_id() -> int:
    return max(movie_info())


def max_user_id() -> int:
    return max(user_info())


def max_job_id() -> int:
    return max(user.job_id for user in user_info().values())


def train(rand_seed: int = 0, test_ratio: float = 0.1) -> Reader:
    return lambda: _ratings(rand_seed, test_ratio, is_test=False)


def test(rand_seed: int = 0, test_ratio: float = 0.1) -> Reader:
    return lambda: _ratings(rand_seed, test_ratio, is_test=True)


def _ratings(seed: int, test_ratio: float, is_test: bool) -> Iterator[list[Any]]:
    draws, users, movies = np.random.RandomState(seed), user_info(), movie_info()
    for user, movie, stars, _ in _table("ratings"):
        if (draws.random_sample() < test_ratio) == is_test:
            yield [*users[int(user)].value(), *movies[int(movie)].value(), [2 * float(stars) - 5]]


def _numbered(names: Iterable[str]) -> dict[str, int]:
    """In sorted order. Paddle's order is a set's, and so changes from one process to the next."""
    return {name: at for at, name in enumerate(sorted(set(names)))}


def _table(name: str) -> Iterator[list[str]]:
    path = cached("movielens", "movielens%2Fml-1m.zip")
    try:
        with zipfile.ZipFile(path) as archive:
            content = archive.read(f"ml-1m/{name}.dat")
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not the whole of ml-1m.zip: {error}") from None
    return (line.decode("latin1").strip().split("::") for line in content.splitlines() if line)
