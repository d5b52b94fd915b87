"""Model-written prompts for the examples. The held-out ones share no template and no subject with the training set."""

import random

SUBJECTS = """photosynthesis; the Roman Empire; climate change; machine learning; the water cycle; inflation; vaccines;
black holes; the French Revolution; electric cars; meditation; the internet; democracy; evolution; jazz; earthquakes;
remote work; solar power; the human heart; chess; ancient Egypt; social media; recycling; the stock market; DNA;
gardening; World War II; sleep; public speaking; the ocean; databases; running; coffee; Shakespeare; gravity;
friendship; cybersecurity; the Moon; healthy eating; photography; probability; the Renaissance; time management; dogs;
learning a language; electricity; travel in Japan; starting a business; rainforests; video games; teamwork; bacteria;
architecture; saving money; the Industrial Revolution; painting; football; robots; stress; farming; algebra; libraries;
cloud computing; the brain; music theory; job interviews; winter; space travel; ethics; online shopping"""

QUESTIONS = """Explain {} in simple terms.; What should everyone know about {}?; Write a short essay on {}.;
List five facts about {}.; Why do people care about {}?; Write a story that involves {}.; Give me some advice on {}.;
What are the pros and cons of {}?; Summarize the history of {}.; Write an email inviting a colleague to a talk on {}.;
How would you teach a child about {}?; What are common mistakes people make about {}?; Describe the future of {}.;
I have to give a presentation on {}. Where do I start?; Write a blog post about {}.; Define {} and give an example.;
How can I learn more about {}?; Tell me about the effects of {} on daily life."""

TASKS = """reverses a string; checks whether a number is prime; sorts a list; counts the words in a file;
finds the largest element of a list; computes a factorial; merges two dictionaries; removes duplicates from a list;
does a binary search; sums the digits of a number; converts Celsius to Fahrenheit; flattens a nested list;
checks for a palindrome; returns the Fibonacci numbers; parses a date; computes an average; transposes a matrix;
validates an email address; finds the common elements of two lists; reads a CSV file"""

REQUESTS = """Write a Python function that {}.; Show me JavaScript code that {}.; I need a Python script that {}.;
Explain step by step a program that {}.; Write a test for a function that {}.; Implement a Java method that {}."""

HELD_OUT = [
    "How does a refrigerator keep food cold?",
    "What is the difference between a lake and a river?",
    "My laptop is very slow. What can I do?",
    "Plan a birthday party for a ten-year-old.",
    "Who was Marie Curie?",
    "How do I bake bread at home?",
    "Compose a letter to my landlord about a broken heater.",
    "Is it better to rent or to buy a house?",
    "Why is the sky blue?",
    "Continue this tale: The lighthouse keeper heard a knock at midnight.",
    "In Python, how can I count the vowels in a sentence?",
    "Create a class for a bank account with deposit and withdraw methods.",
    "A train covers 120 km in 2 hours. What is its speed?",
    "What happens during a trial by jury?",
    "Suggest a few ways to make a small room look bigger.",
    "Compare bees and wasps.",
]


def training_prompts() -> list[str]:
    """Every template with every filling, in a fixed random order."""
    prompts = [
        template.strip().format(filling.strip())
        for templates, fillings in ((QUESTIONS, SUBJECTS), (REQUESTS, TASKS))
        for template in templates.split(";")
        for filling in fillings.split(";")
    ]
    random.Random(0).shuffle(prompts)
    return prompts
