from PIL import Image, ImageDraw

import modeling

ImageDraw.Draw(picture := Image.new("RGB", (320, 240), "white")).ellipse((60, 30, 230, 200), fill="red")
picture.save("circle.png")

lm = modeling.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
lm.processor.image_processor.do_image_splitting = False  # One tile an image, in place of up to 17.

question = [{"type": "image", "image": "circle.png"}, {"type": "text", "text": "What color is the circle?"}]
print(lm.chat([{"role": "user", "content": question}], max_new_tokens=16).text)
