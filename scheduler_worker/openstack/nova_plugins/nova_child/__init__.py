"""The program that Nova's interpreter runs, given this folder. The worker never imports it.

It may import only Nova and Nova's libraries, from Yoga on, and must run on Python 3.8.
"""
