"""Small PDFs, built from their pages' drawing commands."""

import zlib

FONT = b"/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>"


def stream(data, fields=b""):
    data = zlib.compress(data)
    return b"<<%s/Filter/FlateDecode/Length %d>>\nstream\n%s\nendstream" % (fields, len(data), data)


def text(*lines):
    shown = b"".join(b"(%s)'" % line.encode("cp1252") for line in lines)
    return b"BT /F 10 Tf 14 TL 50 750 Td %s ET" % shown


def pdf(*contents, forms=(), trailer=b""):
    """A PDF with one page for each of `contents`. `forms` are drawn with `/X0 Do` and so on."""
    first_page = 3 + len(forms)
    kids = b" ".join(b"%d 0 R" % (first_page + 2 * n) for n in range(len(contents)))
    names = b"".join(b"/X%d %d 0 R" % (n, 3 + n) for n in range(len(forms)))
    resources = b"/Resources<<%s/XObject<<%s>>>>" % (FONT, names)
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[%s]/Count %d/MediaBox[0 0 612 792]>>" % (kids, len(contents)),
        *(stream(form, b"/Subtype/Form/BBox[0 0 612 792]" + resources) for form in forms),
    ]
    for content in contents:
        page = b"<</Type/Page/Parent 2 0 R%s/Contents %d 0 R>>" % (resources, len(objects) + 2)
        objects += [page, stream(content)]
    data, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    end = b"trailer\n<</Size %d/Root 1 0 R%s>>\n" % (len(objects) + 1, trailer)
    return data + table + end + b"startxref\n%d\n%%%%EOF\n" % len(data)
