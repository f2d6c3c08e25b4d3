"""Names what is in a picture, with ResNet-50. It needs Pillow.

python examples/classify.py photo.jpg
"""

import argparse

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture")
    options = parser.parse_args()
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")

    @torch.compile(backend="tolk", options={"freeze": True})
    def classify(pixels):
        batch = ((pixels / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None]
        return model(batch).logits[0].softmax(-1).topk(5)

    picture = ImageOps.fit(Image.open(options.picture).convert("RGB"), (224, 224))
    with torch.no_grad():
        chances, labels = classify(torch.from_numpy(np.array(picture)))
    for chance, label in zip(chances.tolist(), labels.tolist(), strict=True):
        print(f"{chance:6.1%}  {model.config.id2label[label]}")


if __name__ == "__main__":
    main()
