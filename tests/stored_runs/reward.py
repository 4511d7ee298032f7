"""The rewards of the stored runs. A resume compares this code, so it must never change."""


def vowels(completion, row):
    return sum(character in "aeiou" for character in completion) / 8


def digits(completion, row):
    return sum(character.isdigit() for character in completion) / len(f"{row.get('n', 0):08}")
