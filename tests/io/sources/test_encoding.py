"""A file's accented words read right, or the file is refused with `--encoding` named."""

import pytest

from wearout import InputError, read_log

CLEAR = [
    ("cp1252", "España"),
    ("cp1252", "España,Café,Müsli"),
    ("cp1252", "Città,Perù,Caffè,Attualità"),
    ("cp1252", "Économie,Société,Crème brûlée"),
    ("cp1252", "São Paulo,Ørsted,Größe"),
    ("cp1252", "Women\u2019s,£5 \u2013 €6"),
    ("cp1252", "5\xa0km away,1\xa0000 offers,12\xa0€"),
    ("cp1252", "Utilità,búfer,Kopiëren,Norfolkøya,contrôle,Östtimor,seleções,Haïti"),
    ("cp1250", "Książki,Podróże,Świat,Wiadomości,Łódź"),
    ("cp1250", "Zprávy,Počasí,Věda,Příroda,Bydlení"),
    ("cp1251", "Новости,Спорт,Музыка"),
    ("cp1253", "Αθλητικά,Ειδήσεις,Πολιτική"),
    ("cp1254", "Sağlık,Eğitim,Müzik,Yaşam,Alışveriş"),  # noqa: RUF001
    ("cp1255", "חדשות,ספורט,כלכלה"),
    ("cp1256", "أخبار,رياضة,اقتصاد"),
    ("cp932", "ニュース,スポーツ,音楽,経済"),
    ("gbk", "新闻,体育,音乐,财经,科技"),
    ("cp949", "뉴스,스포츠,음악,경제"),
    *((name, "体育,España") for name in ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
]
SPARSE = [
    *(("cp1250", word) for word in ("Gdańsk", "Večer", "Győr", "Łódź", "był")),
    *(("cp1252", word) for word in ("Omã", "Giovedì", "Suècia", "Australië", "naïve")),
    *(("mac-roman", word) for word in ("Café", "España", "Müsli", "Città", "Économie,Société,Santé")),
    ("cp1251", "Спорт"),
    ("cp1254", "olduğu"),
    ("cp1257", "rašymo,Džibutis,išeiti"),
    ("cp866", "распаковать,около,строфы,политику,Гуам"),
    ("cp949", "dselect나,요소로,태그를"),
    ("cp1254", "Sağlık"),  # noqa: RUF001
    ("cp932", "音楽"),
    ("gbk", "体育"),
    ("big5", "新聞,體育,音樂"),
    ("iso8859-2", "Počasí,Věda,Příroda,Bydlení,Škola,Život"),
    ("cp850", "Café,Müsli"),
    ("koi8-r", "Новости,Спорт,Музыка"),
]


def export(words, encoding, ascii_rows=0):
    topics = ["news"] * ascii_rows + words.split(",")
    rows = "".join(f"member,story-{row},{row},{topic}\n" for row, topic in enumerate(topics))
    return f"user_id,item_id,timestamp,topic\n{rows}".encode(encoding)


def topics(path, **options):
    return set(read_log(path, **options).category.vocabulary.names) - {"news"}


@pytest.mark.parametrize(("encoding", "words"), CLEAR)
def test_an_ordinary_export_needs_no_option(saved, encoding, words):
    assert topics(saved(export(words, encoding))) == set(words.split(","))


@pytest.mark.parametrize(("encoding", "words"), SPARSE)
def test_a_few_words_are_read_right_or_refused(saved, encoding, words):
    path = saved(export(words, encoding))
    try:
        found = topics(path)
    except InputError as error:
        assert "--encoding" in str(error)
        found = topics(path, encoding=encoding)
    assert found == set(words.split(","))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(saved, encoding):
    assert topics(saved(export("España", encoding, ascii_rows=50_000))) == {"España"}


@pytest.mark.parametrize("ascii_rows", [0, 20_000])
def test_a_file_joined_from_two_encodings_is_refused(saved, ascii_rows):
    joined = export("España,Café", "utf-8") + export("Müsli", "cp1252", ascii_rows)
    with pytest.raises(InputError, match="--encoding"):
        read_log(saved(joined))
