"""Names that would do harm if they were taken for markup, a formula or a property of every object."""

ODD_CLASSES = ["<img src=x onerror=alert(1)>", "__proto__", '=1+1,"two"', "7"]
ODD_FILES = ["<script>alert(1)</script>.png", '=HYPERLINK("x").png', ' @sum,"a".png', "größe 腫瘍.png", "-1\n2.png"]
