"""Continue text with a GPT-2. This is `gptlet sample`; its loop is in gptlet/model/decoding.py.

python sample.py "Once upon a time"                     with the newest run under runs/
python sample.py "Once" --num-samples 3 --top-p 0.9
python sample.py "The meaning of life is" --model gpt2  with OpenAI's GPT-2
python sample.py --help
"""

import sys

from gptlet.commands import main

if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]]))
